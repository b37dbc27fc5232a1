"""The real coordinator, worker and keeper, on virtual time, in one process. fakes/ has the rest."""
