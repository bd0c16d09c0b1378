<!-- Wazuh rules for fl5g's alerts. Copy to /var/ossec/etc/rules/ on the manager. -->
<group name="ids,fl5g,">

  <!-- Updates and closes stay at level 3. From a file, they follow Wazuh's own rule for EVE alerts. -->
  <rule id="115500" level="3">
    <if_sid>86601</if_sid>
    <field name="alert.signature">^FL5G</field>
    <description>$(alert.signature): incident updated or closed</description>
  </rule>

  <!-- From syslog, they need fl5g_decoders.xml. -->
  <rule id="115501" level="3">
    <decoded_as>fl5g</decoded_as>
    <field name="alert.signature">^FL5G</field>
    <description>$(alert.signature): incident updated or closed</description>
  </rule>

  <rule id="115510" level="10">
    <if_sid>115500, 115501</if_sid>
    <field name="alert.metadata.phase">open</field>
    <field name="alert.metadata.mitre_technique_id">T1498</field>
    <description>$(alert.signature) on $(dest_ip)</description>
    <mitre><id>T1498</id></mitre>
  </rule>

  <rule id="115511" level="10">
    <if_sid>115500, 115501</if_sid>
    <field name="alert.metadata.phase">open</field>
    <field name="alert.metadata.mitre_technique_id">T1499</field>
    <description>$(alert.signature) on $(dest_ip)</description>
    <mitre><id>T1499</id></mitre>
  </rule>

  <rule id="115512" level="6">
    <if_sid>115500, 115501</if_sid>
    <field name="alert.metadata.phase">open</field>
    <field name="alert.metadata.mitre_technique_id">T1046</field>
    <description>$(alert.signature) from $(src_ip)</description>
    <mitre><id>T1046</id></mitre>
  </rule>

  <rule id="115513" level="6">
    <if_sid>115500, 115501</if_sid>
    <field name="alert.metadata.phase">open</field>
    <field name="alert.metadata.mitre_technique_id">T1018</field>
    <description>$(alert.signature) from $(src_ip)</description>
    <mitre><id>T1018</id></mitre>
  </rule>

  <rule id="115514" level="10">
    <if_sid>115500, 115501</if_sid>
    <field name="alert.metadata.phase">open</field>
    <field name="alert.metadata.mitre_technique_id">T1110</field>
    <description>$(alert.signature) from $(src_ip)</description>
    <mitre><id>T1110</id></mitre>
  </rule>

  <rule id="115515" level="10">
    <if_sid>115500, 115501</if_sid>
    <field name="alert.metadata.phase">open</field>
    <field name="alert.metadata.mitre_technique_id">T1190</field>
    <description>$(alert.signature) from $(src_ip)</description>
    <mitre><id>T1190</id></mitre>
  </rule>

  <rule id="115516" level="10">
    <if_sid>115500, 115501</if_sid>
    <field name="alert.metadata.phase">open</field>
    <field name="alert.metadata.mitre_technique_id">T1599</field>
    <description>$(alert.signature) from $(src_ip)</description>
    <mitre><id>T1599</id></mitre>
  </rule>

  <!-- Your own detection rules may name other techniques. -->
  <rule id="115517" level="6">
    <if_sid>115500, 115501</if_sid>
    <field name="alert.metadata.phase">open</field>
    <field name="alert.metadata.kind">scan</field>
    <field name="alert.metadata.mitre_technique_id" negate="yes">T1498|T1499|T1046|T1018|T1110|T1190|T1599</field>
    <description>$(alert.signature) from $(src_ip)</description>
  </rule>

  <rule id="115518" level="10">
    <if_sid>115500, 115501</if_sid>
    <field name="alert.metadata.phase">open</field>
    <field name="alert.metadata.kind">flood|slow|abuse</field>
    <field name="alert.metadata.mitre_technique_id" negate="yes">T1498|T1499|T1046|T1018|T1110|T1190|T1599</field>
    <description>$(alert.signature) from $(src_ip)</description>
  </rule>

</group>
