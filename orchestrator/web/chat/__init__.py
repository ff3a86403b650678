"""A chat endpoint in the AG-UI protocol."""
