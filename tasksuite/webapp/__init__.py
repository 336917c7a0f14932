"""The local web page of `tasksuite teach`."""
