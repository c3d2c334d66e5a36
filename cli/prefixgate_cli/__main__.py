from prefixgate_cli.main import main

main()
