from mmedge.commands.main import main

main()
