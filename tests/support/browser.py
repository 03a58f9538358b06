"""A Selenium wrapper that opens local HTML files in headless Chromium."""

import json
import os
import shutil
from contextlib import contextmanager

import pytest
from selenium import webdriver
from selenium.webdriver.support.wait import WebDriverWait

CHROMIUM_FLAGS = (
    *('--headless', '--disable-gpu', '--disable-quic', '--no-first-run', '--disable-sync'),
    *('--disable-background-networking', '--disable-component-update'),
    '--host-resolver-rules=MAP * ~NOTFOUND',
    '--window-size=1400,1000',
)


@contextmanager
def open_chromium():
    """Start Chromium, or skip the calling test if it or its driver is not installed."""
    # With explicit paths, Selenium neither downloads a driver nor sends telemetry.
    browser_path, driver_path = shutil.which('chromium'), shutil.which('chromedriver')
    if not browser_path or not driver_path:
        pytest.skip('requires chromium and chromedriver on the PATH')
    options = webdriver.ChromeOptions()
    options.binary_location = browser_path
    for flag in CHROMIUM_FLAGS:
        options.add_argument(flag)
    if hasattr(os, 'geteuid') and os.geteuid() == 0:
        options.add_argument('--no-sandbox')  # Chromium does not start as root otherwise.
    options.set_capability('goog:loggingPrefs', {'browser': 'ALL', 'performance': 'ALL'})
    with webdriver.Chrome(options, webdriver.ChromeService(driver_path)) as driver:
        yield Browser(driver)


class Browser:
    """Queries the open page by CSS selector, and reads its console and network logs."""

    def __init__(self, driver):
        self.driver = driver

    def open(self, path):
        """Discard the logs of the previous page and load the file at `path`."""
        self.get_console_errors()
        self.get_requests()
        self.driver.get(path.as_uri())

    def find_elements(self, selector):
        return self.driver.find_elements('css selector', selector)

    def get_texts(self, selector):
        script = 'return [...document.querySelectorAll(arguments[0])].map((e) => e.textContent)'
        return self.driver.execute_script(script, selector)

    def hover(self, selector):
        """Move the pointer to the center of a chart, and return the lines of its tooltip."""
        [chart] = self.find_elements(selector)
        self.driver.execute_script('arguments[0].scrollIntoView({block: "center"})', chart)
        webdriver.ActionChains(self.driver, duration=0).move_to_element(chart).perform()
        tooltip = f'{selector} .hovertext tspan.line, {selector} .hovertext text:not(:has(.line))'
        wait = WebDriverWait(self.driver, timeout=20, poll_frequency=0.05)
        return wait.until(lambda _: self.get_texts(tooltip))

    def get_console_errors(self):
        """Return the script errors and Content Security Policy violations since the last call."""
        return [entry['message'] for entry in self.driver.get_log('browser')]

    def get_requests(self):
        """Return the URLs that the page requested since the last call, except `data:` URLs."""
        entries = self.driver.get_log('performance')
        events = [json.loads(entry['message'])['message'] for entry in entries]
        urls = [
            event['params']['request']['url']
            for event in events
            if event['method'] == 'Network.requestWillBeSent'
            and event['params']['documentURL'].startswith('file:')
        ]
        return [url for url in urls if not url.startswith('data:')]
