"""Internal: the `prefixgate` command. Its flags are public; these modules are not."""
