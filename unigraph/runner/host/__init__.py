"""What a replay does on the host: reads of device values, arithmetic on numbers, and its guards."""
