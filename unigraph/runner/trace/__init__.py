"""What a watched call did: its operators, its reads of the device, and its eager breaks."""
