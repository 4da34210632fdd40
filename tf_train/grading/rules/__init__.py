"""How the rules read and compare answers. All that needs SymPy runs in `server`, under a time limit."""
