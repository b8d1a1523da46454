"""BigDL's LangChain classes, over langchain-huggingface."""
