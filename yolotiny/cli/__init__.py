"""One thin file for each command: parse, call the library, print. Each imports the library only when it runs."""
