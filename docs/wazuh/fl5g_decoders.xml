<!-- Reads alerts that come by syslog. Copy to /var/ossec/etc/decoders/ on the manager. -->
<decoder name="fl5g">
  <program_name>^fl5g$</program_name>
  <plugin_decoder>JSON_Decoder</plugin_decoder>
</decoder>
