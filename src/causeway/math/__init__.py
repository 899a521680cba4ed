"""Reading and weighing the answers to math problems."""
