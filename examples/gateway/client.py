"""The official Python client signs in, lists its tools, and tries each call in calls.json."""

import argparse
import asyncio
import json
from functools import partial
from pathlib import Path

import httpx2
from mcp import Client
from mcp.client.oauth import BrowserAuth

CALLS = json.loads(Path(__file__).with_name("calls.json").read_text())


async def sign_in(user: str, url: str) -> None:
    """In place of a browser: open the provider's page, and follow the user's link."""
    async with httpx2.AsyncClient(follow_redirects=True, timeout=30) as browser:
        page = await browser.get(url)
        await browser.get(page.url, params={"user": user})


async def main(user: str, endpoint: str) -> None:
    auth = BrowserAuth("Python example", open_url=partial(sign_in, user))
    async with Client(endpoint, auth=auth) as client:
        listed = await client.list_tools()
        print(f"{user} sees", *sorted(tool.name for tool in listed.tools))
        for name, arguments in CALLS:
            result = await client.call_tool(name, arguments)
            text = result.content[0].text
            outcome = f"refused {json.loads(text)['code']}" if result.is_error else f"ok {json.dumps(text)}"
            print(name, arguments.get("path") or arguments["repo_path"], outcome)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("user", choices=["ann", "bob"])
    parser.add_argument("endpoint", nargs="?", default="http://127.0.0.1:8000/mcp")
    asyncio.run(main(**vars(parser.parse_args())))
