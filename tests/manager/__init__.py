"""One cluster whose models, adapters and weights the tests change. Each test undoes its changes."""
