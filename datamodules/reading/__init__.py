"""From a file, a data set or a list to `Example`s."""
