"""What lives only while this coordinator leads: the engine, the workers' streams, the collector."""
