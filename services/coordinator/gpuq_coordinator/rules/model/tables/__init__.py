"""The records of one kind each, with the indexes over them. Each table keeps its own indexes true."""
