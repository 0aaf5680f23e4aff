"""What a call did, and what watches it do so."""
