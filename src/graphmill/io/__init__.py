"""Files to columns, id maps, exports and the store."""
