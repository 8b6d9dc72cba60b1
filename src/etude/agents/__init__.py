"""The bundled agents and their tasks."""
