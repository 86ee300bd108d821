"""The strategies of elementwise losses."""
