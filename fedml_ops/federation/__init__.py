"""Sites, the coordinator, and the messages and transport between them."""
