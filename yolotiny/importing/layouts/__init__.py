"""The one finder of output layouts. It lists what outputs could hold, and a test of their boxes decides."""
