"""`encode` for array stores: block coordinate descent over chunks and their seams, with one global certificate."""
