"""Files of conversations and preferences, as other trainers and servers write them."""
