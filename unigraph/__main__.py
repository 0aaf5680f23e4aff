from unigraph.cli import main

raise SystemExit(main())
