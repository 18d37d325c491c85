import json
import os
import sys
from pathlib import Path

from langchain_cohere import CohereRerank
from langchain_core.documents import Document
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_openai import ChatOpenAI, OpenAIEmbeddings

folder, question = Path(sys.argv[1]), sys.argv[2]
documents = [Document(each.read_text(), metadata={"name": each.name}) for each in folder.iterdir()]
embeddings = OpenAIEmbeddings(model="embed", check_embedding_ctx_length=False)
found = InMemoryVectorStore.from_documents(documents, embeddings).similarity_search(question, k=3)
reranker = CohereRerank(model="rerank", top_n=1, base_url=os.environ["CO_API_URL"])
[best] = reranker.compress_documents(found, question)
answer = ChatOpenAI(model="chat").invoke(f"{best.page_content}\n\n{question}").content
print(json.dumps({"best": best.metadata["name"], "answer": answer}))
