"""The gateway: checks requests, submits their streams, and relays the events over HTTP."""
