"""The writers for devices and other pipelines, in one table: see `table`."""
