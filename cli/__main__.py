from mobilize.cli.main import main

main()
