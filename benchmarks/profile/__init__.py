"""Where the time of one step goes, before and after `swap`."""
