"""Pure functions from recorded calls to messages and token samples."""
