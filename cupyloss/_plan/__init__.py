"""From a checked call and a card to launches. Nothing here touches an array or a GPU."""
