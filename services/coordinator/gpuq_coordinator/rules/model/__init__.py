"""The records in memory, and the indexes over them. Each table keeps its own indexes true."""
