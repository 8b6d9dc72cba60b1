.PHONY: browser

# tests/report drives the machine's own browser, and looks for the same names.
browser:
	@for name in chromium chromium-browser google-chrome; do command -v $$name > /dev/null && exit 0; done; \
		echo "The report's test needs chromium, chromium-browser or google-chrome on the PATH."; \
		echo "On Debian: sudo apt-get install chromium. On Ubuntu: sudo snap install chromium."; \
		echo "On macOS, put a script named google-chrome on the PATH that starts Chrome."; \
		exit 1
