"""An export's `check/`: images and right answers, with which its runners test a device stage by stage."""
