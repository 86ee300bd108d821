"""The strategies of losses that reduce each row to a number."""
