from coral.cli import main

main()
