"""Arguments in, progress and messages out. Heavy imports wait until a command needs them."""
