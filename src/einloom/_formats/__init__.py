"""Reading and writing files. They are untrusted: nothing in them is run, and all of it is checked."""
