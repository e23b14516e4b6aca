from ckpt_surgeon.cli.main import main

main()
