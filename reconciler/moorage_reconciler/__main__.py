from moorage_reconciler.cli.main import main

main()
