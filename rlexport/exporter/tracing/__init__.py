"""What needs the user's code or a real RLlib. That always runs in a child process."""
