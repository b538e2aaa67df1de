"""Steps behind the protocols that clients already speak, and the client that makes a served step a local one."""
