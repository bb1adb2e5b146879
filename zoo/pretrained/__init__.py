"""`zoo.Model`, and the functions that build, load, rebuild and export one."""
