"""What serving engines load and compute correctly, and the command that starts one."""
