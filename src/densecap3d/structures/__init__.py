"""The typed records that flow upward through the packages."""
