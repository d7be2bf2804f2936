"""The one search for the settings that weights do not store. `freeze` and `diagnose` both use it."""
