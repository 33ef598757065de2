"""A worker's main program. It answers the requests of every command, so it stands above them all."""
