"""Reading and writing checkpoints. Their files are untrusted: nothing in them is run, and all of it is checked."""
