"""Find attacks in a pandas frame of generated flows, and put each flow's verdict beside it."""

import fl5g

flows = fl5g.generate(8000).to_pandas()  # or pandas.read_csv("flows.csv")
result = fl5g.detect(flows, subscriber_nets="10.45.0.0/16")

for alert in result.alerts:
    if alert["alert"]["metadata"]["phase"] == ["open"]:
        print(alert["alert"]["signature"], "on", alert["dest_ip"])

judged = flows.join(result.verdicts)
print(judged.groupby("class")["SrcAddr"].nunique().rename("sources"))
