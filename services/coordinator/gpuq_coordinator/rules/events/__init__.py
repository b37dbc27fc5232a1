"""The only ways to change the state. The engine calls a function here whose name starts with on_."""
