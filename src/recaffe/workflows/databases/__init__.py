"""Making the databases that data layers read, and their mean images."""
