_target_: nemo.collections.llm.gpt.model.base.GPTModel
