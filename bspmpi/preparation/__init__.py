"""The data command: inspecting a data set, and converting one."""
